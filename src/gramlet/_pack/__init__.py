"""The pack: its files, and the tables served from them. docs/reference/format.md is the specification."""
