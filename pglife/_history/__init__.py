"""What a job leaves on disk about its own course, which is the timeline."""
