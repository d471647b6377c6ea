"""Makes sections 3 to 6 and articles 101 to 300, two in five for one group only. Prints the editor's API token."""

from django.contrib.auth.models import Group, User
from django.db import connection
from news.models import Article, Author, Section
from wagtail.models import APIToken, Page, PageViewRestriction

home = Page.objects.get(depth=2)
sections = {name: home.add_child(instance=Section(title=name)) for name in ("public", "staff", "partner", "imported")}
groups = [Group.objects.create(name=name) for name in ("staff", "partner")]
for group in groups:
    PageViewRestriction.objects.create(page=sections[group.name], restriction_type="groups").groups.add(group)
for n in range(1, 21):
    User.objects.create_user(f"user{n}", password="password").groups.add(groups[n % 2])
editor = User.objects.create_superuser("editor", password="password")
print(APIToken.create_token(user=editor, name="benchmark")[1])

authors = [Author.objects.create(name=f"author{n}") for n in range(1, 11)]
connection.cursor().execute("select setval(pg_get_serial_sequence('wagtailcore_page', 'id'), 100)")
for n in range(101, 301):
    article = Article(title=f"Article {n} topic{n % 12}", slug=f"a{n}", body="Some text. " * 60, author=authors[n % 10])
    sections[{2: "staff", 4: "partner"}.get(n % 5, "public")].add_child(instance=article)
