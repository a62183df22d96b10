"""The dialects that the IR is printed in, and the PTX instructions that they may call."""
