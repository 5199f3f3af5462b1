"""The asv suite. asv imports this folder on its own, so its modules import each other relatively."""
