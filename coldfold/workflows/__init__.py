"""Operations that combine the agent, the jobs and the simulator."""
