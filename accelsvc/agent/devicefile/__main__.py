import json

from accelsvc.agent import devicefile

print(json.dumps(devicefile.schema(), indent=2))
