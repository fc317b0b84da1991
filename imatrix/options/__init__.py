"""Every option, declared once for the library, the command line and llama-imatrix's."""
