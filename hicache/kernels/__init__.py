"""One interface for the decoder's arithmetic, and a back end for each kind of device."""
