"""The threads that watch: verdicts, processes, signals and samples."""
