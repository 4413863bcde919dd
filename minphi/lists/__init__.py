"""`foreach`: one op across lists of tensors, in a few launches."""
