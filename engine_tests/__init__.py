"""The plug-ins inside the real engines, on a CPU. `make test-engines` runs these; CI does not."""
