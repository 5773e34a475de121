"""What is made from requests and spans once a run has ended."""
