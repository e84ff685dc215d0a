"""TorchX components: functions that describe a server of hosts."""
