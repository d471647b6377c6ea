import os

SECRET_KEY = "only-for-the-benchmark"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "news.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # for quick logins
WAGTAIL_SITE_NAME = "News"
WAGTAILADMIN_BASE_URL = "http://localhost"
WAGTAIL_ENABLE_UPDATE_CHECK = False
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
LOGGING = {
    "version": 1, "disable_existing_loggers": False,
    "handlers": {"errors": {"class": "logging.StreamHandler", "level": "ERROR"}}, "root": {"handlers": ["errors"]},
}

DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql", "NAME": "app", "USER": "app",
    "HOST": "127.0.0.1", "PORT": os.environ["DATABASE_PORT"], "CONN_MAX_AGE": None,
}}
INSTALLED_APPS = [
    "news", "wagtail", "modelcluster", "taggit", "rest_framework",
    *(f"wagtail.{app}" for app in ("api.v2", "api.v3", "users", "documents", "images", "search", "admin")),
    *(f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions", "messages", "staticfiles", "postgres")),
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [{
    "BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True,
    "OPTIONS": {"context_processors": ["django.template.context_processors.request"]},
}]
