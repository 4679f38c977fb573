"""Every private torch name and third-role reset. Takes callbacks, never a Stage."""
