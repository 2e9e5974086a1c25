"""The languages that are analyzed with tree-sitter: one implementation, and a table of grammars."""
