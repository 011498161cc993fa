"""Short templates that write tool calls and reasoning as each family's own does."""

CALLS = {
    "Hermes": (
        '{% for call in calls %}<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n'
        '</tool_call>{{ "" if loop.last else "\\n" }}{% endfor %}'
    ),
    "FunctionTags": (
        "{% for call in calls %}<tool_call>\n<function={{ call.name }}>\n{% for key, value in call.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value | tojson if value is mapping or value is iterable and value is not string "
        'else value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{{ "" if loop.last else "\\n" }}{% endfor %}'
    ),
    "MistralList": (
        '[TOOL_CALLS][{% for call in calls %}{{ (call | tojson)[:-1] }}, "id": "a1b2c3d4e"}'
        '{{ "]" if loop.last else ", " }}{% endfor %}'
    ),
    "MistralNames": (
        "{% for call in calls %}[TOOL_CALLS]{{ call.name }}[CALL_ID]a1b2c3d4e[ARGS]{{ call.arguments | tojson }}"
        "{% endfor %}"
    ),
    "Llama": '{"name": "{{ calls[0].name }}", "parameters": {{ calls[0].arguments | tojson }}}',
}
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]


def chat_template(family, opening=""):
    """`opening` follows the generation prompt."""
    return (
        "{% if tools %}<|im_start|>system\nYou can call these: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}{{ suffix }}"
        "{% if 'tool_calls' in message %}{% set calls = message.tool_calls | map(attribute='function') | list %}"
        + CALLS[family]
        + "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% endif %}"
    )
