"""Many runs at once: sweeps that share their data, and the reports that compare them."""
