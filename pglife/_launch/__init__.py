"""Who and where am I: launchers, devices and the rendezvous."""
