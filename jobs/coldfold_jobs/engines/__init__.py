"""The typed pipeline of stages, and the local and Spark engines that run it."""
