"""The soak: many clients on mixed transports, through kills, rollouts, timeouts and interrupts."""
