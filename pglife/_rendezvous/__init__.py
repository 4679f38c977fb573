"""Who and where am I: launchers, devices, and how ranks meet."""
