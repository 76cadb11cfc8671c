"""The communicator through which ranks exchange arrays, and its transports."""
