"""The engines that run clusters, behind one interface."""
