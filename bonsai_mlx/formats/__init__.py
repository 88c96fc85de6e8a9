"""Model file formats, and the matrices in them. Nothing here knows any architecture."""
