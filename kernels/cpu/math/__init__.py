"""The functions of `math` as LLVM IR without branches, so that loops around them vectorise."""
