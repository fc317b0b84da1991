"""The built-in calibration corpus, installed as `imatrix.data`."""
