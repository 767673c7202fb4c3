"""What the tokenizer, the converter and the grammars share about text."""
