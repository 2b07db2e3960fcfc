"""The job of predicting the next token."""
