"""Graph JSON, version 1: `reading` it, `writing` it, and its JSON `schema`.

Users store these documents, so whatever loads today must load for ever, with the same meaning.
"""
