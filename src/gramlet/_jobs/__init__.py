"""Commands that load a model and then measure it. Each imports torch only when called."""
