"""What the gateway's grammars and the attention service's must agree on."""

# Enough for indented JSON, while a model that has lost its way cannot write blanks for ever.
JSON_WHITESPACE = r"[ \t\r\n]{1,64}"
