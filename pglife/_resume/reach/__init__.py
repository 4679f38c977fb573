"""What a piece of code can reach by name, read from its bytecode."""
