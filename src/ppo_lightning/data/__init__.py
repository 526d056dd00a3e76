"""Files to records to tokens, the DataModule and the experience buffer."""
