"""CPU requests for a workload that a HorizontalPodAutoscaler scales on CPU utilisation.

`demand` records usage summed over pods, `simulation` models the HPA, and `planner` chooses the requests.
"""
