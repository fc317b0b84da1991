"""Files to documents. `files.FORMATS` lists the formats."""
