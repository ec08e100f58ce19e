"""CNTK's ops, and the formats that use them: its model files and graph JSON."""
