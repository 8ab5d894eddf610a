"""`rlvlm.Session`: the calls from which every training loop is made."""
