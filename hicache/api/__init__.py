"""One module for each wire protocol. They translate, and nothing more."""
