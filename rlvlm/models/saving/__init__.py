"""A saved model's files other than its weights.

They are the starting folder's own, with only what the run changed. transformers' `save_pretrained`
would rewrite them in its newest layout, which older versions refuse or silently misread.
"""
