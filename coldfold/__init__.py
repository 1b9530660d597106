"""The command line, and the workflows that join agent, jobs and simulator."""
