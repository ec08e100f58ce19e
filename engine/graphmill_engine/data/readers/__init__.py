"""One module for each family of formats. A reader is a function from a Config and a Source to Blocks."""
