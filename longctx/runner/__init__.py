"""From a request to finished stages."""
