"""The pack: its files, and the tables served from them. docs/format.md is the specification."""
