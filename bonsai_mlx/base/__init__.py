"""What every layer uses: errors, array types, checks, files and the operating system."""
