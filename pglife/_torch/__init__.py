"""Every private torch name and third-party reset. Takes callbacks, never a Stage."""
