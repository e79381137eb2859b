"""What travels and what is stored: messages, framing, errors, limits, quantities. No I/O."""
