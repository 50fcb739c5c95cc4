"""The formats that models call tools in. Each file says how one is recognised, written and constrained."""
