"""What a job writes to disk about its own course. So far that is the timeline."""
