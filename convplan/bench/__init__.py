"""`convplan bench`: every driver that times layers or models. `command.py` lists them."""
