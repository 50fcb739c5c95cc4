from moray_worker.checkpoint.config import Config


def family_of(config: Config) -> str:
    return config.choice("model_type", ("falcon_h1", "gpt_oss", "llama", "nemotron_h"))
