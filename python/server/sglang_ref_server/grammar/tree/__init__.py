"""The tree that EBNF and structural tags are read into, and its way to Lark.

llguidance's lexer is greedy and never backs up, so a lexeme can swallow text that another reading
needs. A lexeme for each character is always exact, but slow where most tokens are allowed. So
`writer.py` starts from that, and writes a longer lexeme only where `rivals.py` proves it harmless.
"""
