"""The code of each task in `config/tasks.py`: its workload, its runner, its verification and its metrics."""
