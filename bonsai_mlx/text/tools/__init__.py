"""Tool calling: the tools' definitions, and how calls are parsed and constrained."""
