"""What travels in requests and replies, decoded to the engine's types and encoded from them. It knows no transport."""
