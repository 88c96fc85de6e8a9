"""The routes that generate no text."""
